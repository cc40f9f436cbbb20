"""The OpInfo entries that pass with backend="aot_eager" and not with Kiln, with their causes."""

EXCEPTIONS = {
    "__rmod__": "on a GPU, an integer remainder by zero is undefined; Kiln gives 0",
    "index_fill": "PyTorch 2.11 traces a size of 1 for `unique` in the backward, and Kiln raises",
}
