"""Running a trained model: generation and scoring, on the layers that train."""
