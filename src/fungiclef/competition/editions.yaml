# The file layout, submission format and metric of each edition. `Edition` in editions.py documents the keys.
"2025": &fungitastic
  includes: FungiTastic
  tables:
    train: [fungitastic-fewshot-train*]
    val: [fungitastic-fewshot-val*]
    test: [fungitastic-fewshot-test*]
  image_directories:
    train: [train/500p, train/720p, train/fullsize, train/300p]
    val: [val/500p, val/720p, val/fullsize, val/300p]
    test: [test/500p, test/720p, test/fullsize, test/300p]
  submission_columns: [observationId, predictions]
  top_k: 10
  metric: recall_at_5
  open_set: false
FungiTastic:
  <<: *fungitastic
  includes: null
  tables:
    train: [fungitastic*-train]
    val: [fungitastic*-val]
    test: [fungitastic*-test]
"2024":
  includes: "2023"
  detection_patterns: [fungiclef2024_testmetadata*]
  tables:
    train: [fungiclef2023_train_metadata*]
    val: [fungiclef2023_val_metadata*]
    test: [fungiclef2024_testmetadata*]
  image_directories: &danish
    train: &df20 [DF20, DF20_300]
    val: &both [DF21, DF21_300, DF20, DF20_300]
    test: *both
  submission_columns: [observation_id, class_id]  # as its submission scripts write it
  metric: track3
"2023":
  tables:
    train: [fungiclef2023_train_metadata*]
    val: [fungiclef2023_val_metadata*]
    test: [fungiclef2023_public_test_metadata*]
  image_directories: *danish
  submission_columns: [observationID, class_id]
"2022":
  tables:
    train: [df20-train_metadata]
    val: [df20-val_metadata]
    test: [fungiclef2022_test_metadata*]
  image_directories: *danish
DF20:
  tables:
    train: [df20-train_metadata_prod*, df20m-train_metadata*]
    val: [df20-public_test_metadata*, df20m-public_test_metadata*]
  image_directories:
    train: &mini [DF20, DF20_300, DF20M]
    val: *mini
DF24:
  tables:
    train: [danishfungi2024*train*, df24*train*]
    val: [danishfungi2024*test*, df24*test*]
  image_directories:
    train: &df24 [DF24, DF24_300, DF24M, DF20, DF20_300, DF20M]
    val: *df24
# Any other data. Its tables and image directories are detected by words such as train and test in their names.
plain: {}
# The same with a sample submission, which sets the columns. It has no label for an unknown class.
kaggle:
  open_set: false
