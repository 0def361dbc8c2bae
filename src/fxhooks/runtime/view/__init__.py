"""What lets a traced module stand for its model, without putting the model at risk."""
