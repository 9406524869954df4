"""Reads from a compiled kernel how it moves each of its tensors."""

import collections
import re
from typing import NamedTuple

_PTX_VALUE, _LLVM_VALUE = r"%[a-z]+\d+|\w+_param_\d+|__cudart", r"%[\w.]+"


class Access(NamedTuple):
    kind: str  # "load", "store", or "copy" for an asynchronous load into shared memory
    size: int  # in bytes


LOAD, STORE = {("load", 16)}, {("store", 16)}
VECTORS_ONLY = LOAD | STORE


def accesses(assembly):
    """Each kind of global access in PTX or AMD's assembly, whatever its tensor."""
    found = {access for access, _ in _ptx_accesses(assembly)}
    for kind, unit in re.findall(r"\b(?:global|buffer|flat)_(load|store)_(\w+)", assembly):
        found.add(Access(kind, {"dwordx4": 16, "dwordx2": 8, "dword": 4}.get(unit, 2)))
    return found


def by_operand(code, count):
    """The accesses to each of the first parameters, in PTX or in LLVM's IR for AMD.

    An access belongs to every parameter from which its address is computed.
    """
    if ".entry" in code:
        parameters, value = re.findall(r"\.param .*?(\w+_param_\d+)", code), _PTX_VALUE
        steps = re.findall(r"^\s*(?!st\.|cp\.|ld\.global)[a-z][\w.]*\s+(%rd?\d+),(.*);", code, re.M)
        found = _ptx_accesses(code)
    else:
        signature, code = code.partition("define amdgpu_kernel")[2].split("\n", 1)
        parameters, value = re.findall(_LLVM_VALUE, signature), _LLVM_VALUE
        steps = re.findall(r"^\s*(%[\w.]+) = (?!load |.*buffer\.load)(.*)", code, re.M)
        found = _llvm_accesses(code)
    users = collections.defaultdict(set)
    for result, operands in steps:
        for operand in re.findall(value, operands):
            users[operand].add(result)
    derived = [_reachable(parameter, users) for parameter in parameters[:count]]
    explained = _reachable("__cudart", users).union(*derived)  # libdevice has tables of its own
    assert all(address in explained for _, address in found)
    return [{access for access, address in found if address in values} for values in derived]


def _reachable(start, users):
    found, pending = set(), [start]
    while pending:
        found.add(value := pending.pop())
        pending += users[value] - found
    return found


def _ptx_accesses(code):
    found = []
    for kind, suffixes, address in re.findall(r"\b(ld|st)\.global(\S*)\s[^\[]*\[\s*([%\w]+)", code):
        count, bits = re.search(r"(?:\.v(\d))?\.[bfsu](\d+)$", suffixes).groups(1)
        size = int(count) * int(bits) // 8
        found.append((Access("load" if kind == "ld" else "store", size), address))
    copy = r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[\s*(%\w+).*?\], (\w+)"
    return found + [(Access("copy", int(size, 0)), at) for at, size in re.findall(copy, code)]


def _llvm_accesses(code):
    found = []
    element = r"(?:<(\d+) x )?(i\d+|half|bfloat|float)>?"
    address = r"ptr addrspace\([18]\) (?:\w+ )*(%[\w.]+)"
    forms = {
        "load": (rf"= load {element}, {address}", rf"{element} @\S*buffer\.load\S*\({address}"),
        "store": (
            rf"^\s*store {element} .*, {address}",
            rf"buffer\.store\S*\({element} .*?, {address}",
        ),
    }
    for kind, patterns in forms.items():
        for count, name, pointer in (m for p in patterns for m in re.findall(p, code, re.M)):
            bits = {"half": 16, "bfloat": 16, "float": 32}.get(name) or int(name[1:])
            found.append((Access(kind, int(count or 1) * bits // 8), pointer))
    return found
