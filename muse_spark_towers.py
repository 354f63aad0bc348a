from .modeling_muse_spark import MuseVisionTower  # MOVED  # noqa: F401
