"""The request and reply formats: LMI's and TGI's, OpenAI's, and SageMaker Runtime's."""
