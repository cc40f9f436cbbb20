"""The OpInfo entries that Kiln is known to get wrong, by route, with their causes."""

EXCEPTIONS = {
    "compile": {
        "__rmod__": "on a GPU, an integer remainder by zero is undefined; Kiln gives 0",
    },
    "capture": {
        "__rmod__": "as above",
    },
}
