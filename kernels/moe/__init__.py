"""What a mixture of experts needs below autograd: counts, row picks and exchanges."""
