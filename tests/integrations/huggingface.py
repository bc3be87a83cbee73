"""Offline use of transformers."""

import os
import sys
from unittest import mock

import pytest


def import_transformers():
    """Import transformers, or skip the test."""
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        pytest.importorskip("transformers.activations")
    return sys.modules["transformers"]
