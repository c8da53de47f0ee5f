"""From episodes to a published dataset: the encoder, the filters, the sink and the output."""
