"""The OpInfo entries that pass with backend="aot_eager" and not with Kiln, with their causes."""

EXCEPTIONS = {}
