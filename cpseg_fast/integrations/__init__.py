"""Removable patches that speed up other libraries. A library is imported only when it is patched."""

from cpseg_fast.integrations.patch import Patch
from cpseg_fast.integrations.torchvision import patch_torchvision
from cpseg_fast.integrations.ultralytics import patch_ultralytics

__all__ = ["Patch", "patch_torchvision", "patch_ultralytics"]
