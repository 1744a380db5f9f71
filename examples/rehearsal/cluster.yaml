nodes:
- name: head
  gpus: []
- name: gpu
  count: 2
  gpus: 2 x L4
