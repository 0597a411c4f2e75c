from tests.support.native import require_native_targets  # noqa: F401
