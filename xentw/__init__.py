"""Label-smoothed cross entropy with class weights."""
