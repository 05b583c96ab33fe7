from tests.support import without_linux  # noqa: F401
