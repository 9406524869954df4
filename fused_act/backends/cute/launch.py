"""Binds a product to a compiled GEMM."""

from fused_act.backends.cute import driver, tiles
from fused_act.backends.cute.epilogue import Epilogue, Parameter
from fused_act.backends.cute.gemm import Gemm
from fused_act.backends.product import Launch, Part, Product


def prepare(product: Product) -> Launch:
    job = product.job
    tile = tiles.choose(product)
    loads, stores = _matrices(product.kept), _matrices(product.outputs)
    epilogue = Epilogue(
        driver.arithmetic_of(job),
        job.dtype,
        tile.rows,
        tile.columns // len(product.weights),
        tuple(loads.values()),
        tuple(stores.values()),
        product.stores_sums,
        tuple(Parameter(part.dtype, bool(part.strides[0])) for part in product.parameters),
    )
    transposed = not product.weights_dense_along(1)
    gemm = Gemm(epilogue, len(product.weights), tile.cluster, transposed, bool(product.biases))

    parts = (product.x, *product.weights, *loads, *stores, *product.parameters, *product.biases)
    blocks = min(
        tiles.blocks_needed(product, tile), product.processors // tile.cluster * tile.cluster
    )
    integers = [blocks, *job.shape, product.depth, *(max(part.strides) for part in parts)]
    return Launch(driver.launcher(gemm, len(parts), integers, job.scalars, job.device), parts)


def _matrices(parts: tuple[Part, ...]) -> dict[Part, int]:
    """How many parts each holds. Interleaved ones move together, from the address of the gate."""
    return {part: part.strides[1] for part in parts if part.strides[1] == 1 or not part.offset}
