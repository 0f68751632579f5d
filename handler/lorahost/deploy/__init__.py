"""SageMaker endpoints and adapter components. Needs neither torch nor vLLM."""
