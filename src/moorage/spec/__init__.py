"""The nouns: deployment, cluster, plan, finding; and loading them from YAML. Decides nothing."""
