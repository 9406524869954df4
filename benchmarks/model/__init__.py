"""A whole Llama: stock, with the SwiGLU of Liger, and patched."""
