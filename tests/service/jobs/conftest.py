from tests.sdk.recipes.conftest import pairs  # noqa: F401
