"""The batching rule of `AspectBuckets`: its steps, its schedule, its image sizes and its part of a state."""
