{
 "input": "prompts.jsonl",
 "output_dir": "collection",
 "models": {
  "m2": {
   "model": "m2",
   "url": "http://127.0.0.1:44785/v1"
  },
  "m4": {
   "model": "m4",
   "url": "http://127.0.0.1:44785/v1"
  },
  "judge": {
   "model": "judge",
   "url": "http://127.0.0.1:44785/v1"
  }
 },
 "prompts": {
  "current": "m2",
  "strong": "m4",
  "reward_model": "full",
  "epsilon": -100
 },
 "responses": {
  "models": [
   "m2",
   "m4"
  ]
 },
 "filter": {
  "judge": "judge"
 },
 "label": {
  "votes": 2,
  "validation_share": 0.3
 }
}