import nnopt.testing

nnopt.testing.configure_lit(config, __file__)  # noqa: F821 (lit defines config)
