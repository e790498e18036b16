"""Why a store cannot be used. Only `Corrupt` means that its files should be set aside."""


class StorageError(Exception):
    """Base of every error of this package. Raised itself for I/O errors, locks and permissions."""


class Corrupt(StorageError):
    """The file is damaged, or is not the kind of file that was expected."""


class DiskFull(StorageError):
    """There is no room for a write. What was saved before is intact."""


class NewerFormat(StorageError):
    """A later release wrote the file. It is left untouched."""


class WrongCluster(StorageError):
    """The file is intact, but belongs to another cluster."""
