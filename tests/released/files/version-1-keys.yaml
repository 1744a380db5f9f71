# Every key of version 1, and its odd spellings. Never edit this file: it stands for what users have stored.
version: 1
keys:
  plain:
    key: sk-2c1f0b7e94d3a658
    models: [chat]
    requests_per_minute: 1
  every-model: {key: sk-every-model-0000}
  no-model: {key: sk-no-model-00000000, models: []}
  Odd Name:
    Key: ' sk-with-spaces-around '
    MODELS: embed
    requests-per-minute: '600'
  short: {key: k}
  dollars: {key: pa$$word$1, requests_per_minute: }
  2024: {key: 1234567890123456}
