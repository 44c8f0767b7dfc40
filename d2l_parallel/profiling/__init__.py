"""Recording, reading, reporting on and diagnosing traces."""
