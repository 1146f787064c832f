"""The conformance cases, which `tp-layers verify` and the test suite share."""
