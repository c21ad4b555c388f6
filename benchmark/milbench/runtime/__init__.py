"""The only code that imports Ray or MLflow. It knows nothing of slides or models."""
