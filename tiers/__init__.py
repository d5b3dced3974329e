"""Everything below the device: page keys, the host arena and the disk. Internal to kvtier."""
