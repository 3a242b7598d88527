"""The op library's benchmark. Only `cases` and `report` load without the library itself."""
