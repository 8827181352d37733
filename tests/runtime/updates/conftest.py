from tests.transforms.test_offload import to  # noqa: F401
