"""How each family of transformers spells our settings and weights. Both directions read this."""

from megatron.pretrained.hf.families import classic, mixtures, modern

#: A model is exported as the first that can express it, unless it came from another.
FAMILIES = {
    family.model_type: family
    for family in (*classic.FAMILIES, *modern.FAMILIES, *mixtures.FAMILIES)
}
