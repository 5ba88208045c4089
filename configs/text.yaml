# Topics of Reuters-21578 titles, with a LoRA adapter on a pretrained encoder. It needs the `text`
# extra, and reuters_titles.csv.gz (event_time, title, topic) in configs/data/.
#   cl-runtime backtest configs/text.yaml
name: reuters
data: {history: data/reuters_titles.csv.gz, event_time: event_time}
label: {column: topic, task: multiclass}
features:
  text: [title]
model:
  encoder:
    name: sentence-transformers/all-MiniLM-L6-v2
    tune: lora # or full; or head, which is quickest on a CPU
