"""DeepSpeed's JSON config. Importing this package loads pydantic.

Invariant: a key is honoured (a field in `model.py` or `sections.py`), or skipped and reported, or
refused (`unsupported.py`). None is dropped in silence.
"""

from distopt.engine.config.batch import BatchSizes
from distopt.engine.config.model import Config

__all__ = ["BatchSizes", "Config"]
