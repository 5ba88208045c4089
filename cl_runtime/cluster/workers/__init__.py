"""Ray Train worker groups: their lifecycle, and the code that runs in each worker."""
