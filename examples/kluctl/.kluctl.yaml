discriminator: capkv-{{ target.name }}
targets:
- name: staging
- name: production
