"""What a run did: as text, as JSON, as a page, and rule by rule."""
