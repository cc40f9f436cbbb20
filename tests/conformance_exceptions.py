"""The OpInfo entries that Kiln is known to get wrong, by route, with their causes."""

EXCEPTIONS = {
    "compile": {
        "__rmod__": "on a GPU, an integer remainder by zero is undefined; Kiln gives 0",
        "index_fill": "PyTorch 2.11 traces a size of 1 for `unique` in the backward; Kiln raises",
    },
    "capture": {
        "__rmod__": "as above",
    },
}
