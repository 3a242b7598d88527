"""The benchmark of the op library. Only `cases` loads without the library itself."""
