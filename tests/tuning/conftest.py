from tests.toys import cli, crowds, weights  # noqa: F401
