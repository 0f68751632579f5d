"""Wire formats and routes. `boundary` is the one place that turns failures into replies."""
