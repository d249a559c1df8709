"""Time one decoder layer at each layout's shapes, with torch alone."""
