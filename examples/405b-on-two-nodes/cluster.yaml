nodes:
- name: head
  gpus: []
- name: gpu
  count: 2
  gpus: 8 x H100
