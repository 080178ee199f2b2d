"""The one mechanism under every chankit wait. `docs/architecture.md` gives the tour."""

try:
    import chankit._core.compiled  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"chankit's compiled core is not built in {__path__[0]}. If this is a clone, build it with "
        "`pip install -e .`, or run from another folder to use the chankit that is installed"
    ) from error
