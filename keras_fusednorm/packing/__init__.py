"""Layers that train one flat buffer, and the layouts that say where each weight lies in it."""
