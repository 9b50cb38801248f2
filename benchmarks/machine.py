"""What a time was taken on."""

import platform
import re
from pathlib import Path


def processor() -> str:
    cpu_info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return named[1] if named else platform.processor()
