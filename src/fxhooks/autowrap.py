"""The functions of other libraries that count as one operation, in a graph and on an eager model.

einops parses a pattern and checks shapes in Python, which a proxy cannot go through. Its call is
one node, and so has one name, such as ``attn.rearrange_1``.
"""

import einops

EINOPS = {
    name: getattr(einops, name)
    for name in ("rearrange", "repeat", "reduce", "einsum", "pack", "unpack")
}
