# The full data sets. `stand_in` is the file under `data_dir` that replaces a download.

# FarsTail: Amirkhani et al. 2020, Apache-2.0.
nli-fa:
  language: fa
  train: &farstail-train
    url: https://raw.githubusercontent.com/dml-qom/FarsTail/5d6322c40368ea5fab50e406e083e537a7d97817/data/Train-word.csv
    sha256: 552cfe796652dc5ea02d53cd23e8b9d1d6d243bbf05fea2d9f959e9b851fbdd3
    stand_in: farstail/Train-word.csv
  unlabelled: *farstail-train  # so that a teacher can give its training pairs soft labels too
  dev: &farstail-dev
    url: https://raw.githubusercontent.com/dml-qom/FarsTail/5d6322c40368ea5fab50e406e083e537a7d97817/data/Val-word.csv
    sha256: a1f2a8bec45a597f5971c58911fabf3d9f7574b819bf637ab94f08f7be1c963e
    stand_in: farstail/Val-word.csv
  test: &farstail-test
    url: https://raw.githubusercontent.com/dml-qom/FarsTail/5d6322c40368ea5fab50e406e083e537a7d97817/data/Test-word.csv
    sha256: d0dd25408036e5dd8587a8e0d98585b46b4a7d0057fece0992fb8d490ad44f4f
    stand_in: farstail/Test-word.csv
# FarsTail as it would be with nobody to label its training pairs.
nli-fa-unlabelled: &unlabelled {language: fa, unlabelled: *farstail-train, dev: *farstail-dev, test: *farstail-test}
nli-fa-unlabelled-swapped: {<<: *unlabelled, swap_facts: true}

# XNLI: Conneau et al. 2018, CC BY-NC 4.0. Its training sets are MultiNLI (Williams et al. 2018), machine-translated.
nli-en:
  language: en
  train:
    <<: &xnli {hub: facebook/xnli, revision: b8dd5d7af51114dbda02c0e3f6133f332186418e}
    config: en
    split: train
    stand_in: xnli/train-en.tsv
  dev: {<<: *xnli, config: en, split: validation, stand_in: xnli/dev-en.tsv}
  test: {<<: *xnli, config: en, split: test, stand_in: xnli/test-en.tsv}
nli-es:
  language: es
  train: {<<: *xnli, config: es, split: train, stand_in: xnli/train-es.tsv}
  dev: {<<: *xnli, config: es, split: validation, stand_in: xnli/dev-es.tsv}
  test: {<<: *xnli, config: es, split: test, stand_in: xnli/test-es.tsv}
nli-de:
  language: de
  train: {<<: *xnli, config: de, split: train, stand_in: xnli/train-de.tsv}
  dev: {<<: *xnli, config: de, split: validation, stand_in: xnli/dev-de.tsv}
  test: {<<: *xnli, config: de, split: test, stand_in: xnli/test-de.tsv}
nli-fr:
  language: fr
  train: {<<: *xnli, config: fr, split: train, stand_in: xnli/train-fr.tsv}
  dev: {<<: *xnli, config: fr, split: validation, stand_in: xnli/dev-fr.tsv}
  test: {<<: *xnli, config: fr, split: test, stand_in: xnli/test-fr.tsv}
nli-ar:
  language: ar
  train: {<<: *xnli, config: ar, split: train, stand_in: xnli/train-ar.tsv}
  dev: {<<: *xnli, config: ar, split: validation, stand_in: xnli/dev-ar.tsv}
  test: {<<: *xnli, config: ar, split: test, stand_in: xnli/test-ar.tsv}
nli-tr:
  language: tr
  train: {<<: *xnli, config: tr, split: train, stand_in: xnli/train-tr.tsv}
  dev: {<<: *xnli, config: tr, split: validation, stand_in: xnli/dev-tr.tsv}
  test: {<<: *xnli, config: tr, split: test, stand_in: xnli/test-tr.tsv}
nli-ur:
  language: ur
  train: {<<: *xnli, config: ur, split: train, stand_in: xnli/train-ur.tsv}
  dev: {<<: *xnli, config: ur, split: validation, stand_in: xnli/dev-ur.tsv}
  test: {<<: *xnli, config: ur, split: test, stand_in: xnli/test-ur.tsv}
nli-zh:
  language: zh
  train: {<<: *xnli, config: zh, split: train, stand_in: xnli/train-zh.tsv}
  dev: {<<: *xnli, config: zh, split: validation, stand_in: xnli/dev-zh.tsv}
  test: {<<: *xnli, config: zh, split: test, stand_in: xnli/test-zh.tsv}

# PersianQA: Ayoubi and Davoodeh 2021, GPL-3.0. It has no dev set, so its test set is the one that models are chosen on.
qa-fa:
  kind: qa
  language: fa
  train:
    url: https://raw.githubusercontent.com/sajjjadayobi/PersianQA/ba4806eb7894b1e78e214e16e7e717840c129450/dataset/pqa_train.json
    stand_in: persianqa/pqa_train.json
  dev:
    url: https://raw.githubusercontent.com/sajjjadayobi/PersianQA/ba4806eb7894b1e78e214e16e7e717840c129450/dataset/pqa_test.json
    stand_in: persianqa/pqa_test.json

# DROP: Dua et al. 2019, CC BY-SA 4.0. Its test set is hidden, and no translation is public: the tests are 12 or more
# passages of your own choice and their translations, in DROP's layout, with the same ids in every language.
drop-en:
  kind: drop
  language: en
  train:
    <<: &drop
      url: https://s3-us-west-2.amazonaws.com/allennlp/datasets/drop/drop_dataset.zip
      sha256: 39d2278a29fd729de301b111a45f434c24834f40df8f4ff116d864589e3249d6
    member: drop_dataset/drop_dataset_train.json
    stand_in: drop/drop_dataset_train.json
  dev: {<<: *drop, member: drop_dataset/drop_dataset_dev.json, stand_in: drop/drop_dataset_dev.json}
  test: &en {stand_in: drop/parallel.en.json}
drop-de: {kind: drop, language: de, test: &de {stand_in: drop/parallel.de.json}}
drop-zh: {kind: drop, language: zh, test: &zh {stand_in: drop/parallel.zh.json}}
drop-fa: {kind: drop, language: fa, test: &fa {stand_in: drop/parallel.fa.json}}

# The same files, cut so that a model can be fine-tuned on a few of the passages.
drop-en-few:
  kind: drop
  language: en
  train: {<<: *en, passages: 1-4}
  dev: {<<: *en, passages: 5-6}
  test: {<<: *en, passages: 7-}
drop-de-few:
  kind: drop
  language: de
  train: {<<: *de, passages: 1-4}
  dev: {<<: *de, passages: 5-6}
  test: {<<: *de, passages: 7-}
drop-zh-few:
  kind: drop
  language: zh
  train: {<<: *zh, passages: 1-4}
  dev: {<<: *zh, passages: 5-6}
  test: {<<: *zh, passages: 7-}
drop-fa-few:
  kind: drop
  language: fa
  train: {<<: *fa, passages: 1-4}
  dev: {<<: *fa, passages: 5-6}
  test: {<<: *fa, passages: 7-}

# A name with {language} states a family: one task for each of its `languages`.

# AmericasNLI: Ebrahimi et al. 2022, CC BY-SA. You supply its two files, from nala-cub/AmericasNLI. It has no training set, so shots are
# drawn from its dev set. It translates XNLI's dev and test sets, so a model for it must not be trained on those.
americasnli-{language}:
  languages: aym, bzd, cni, gn, hch, nah, oto, quy, shp, tar
  train: {stand_in: americasnli/dev.tsv}
  test: {stand_in: americasnli/test.tsv}

# SIB-200: Adelani et al. 2024, CC BY-SA 4.0.
sib-{language}:
  kind: classification
  languages:
    ace_Arab, ace_Latn, acm_Arab, acq_Arab, aeb_Arab, afr_Latn, ajp_Arab, aka_Latn, als_Latn, amh_Ethi, apc_Arab,
    arb_Arab, arb_Latn, ars_Arab, ary_Arab, arz_Arab, asm_Beng, ast_Latn, awa_Deva, ayr_Latn, azb_Arab, azj_Latn,
    bak_Cyrl, bam_Latn, ban_Latn, bel_Cyrl, bem_Latn, ben_Beng, bho_Deva, bjn_Arab, bjn_Latn, bod_Tibt, bos_Latn,
    bug_Latn, bul_Cyrl, cat_Latn, ceb_Latn, ces_Latn, cjk_Latn, ckb_Arab, crh_Latn, cym_Latn, dan_Latn, deu_Latn,
    dik_Latn, dyu_Latn, dzo_Tibt, ell_Grek, eng_Latn, epo_Latn, est_Latn, eus_Latn, ewe_Latn, fao_Latn, fij_Latn,
    fin_Latn, fon_Latn, fra_Latn, fur_Latn, fuv_Latn, gaz_Latn, gla_Latn, gle_Latn, glg_Latn, grn_Latn, guj_Gujr,
    hat_Latn, hau_Latn, heb_Hebr, hin_Deva, hne_Deva, hrv_Latn, hun_Latn, hye_Armn, ibo_Latn, ilo_Latn, ind_Latn,
    isl_Latn, ita_Latn, jav_Latn, jpn_Jpan, kab_Latn, kac_Latn, kam_Latn, kan_Knda, kas_Arab, kas_Deva, kat_Geor,
    kaz_Cyrl, kbp_Latn, kea_Latn, khk_Cyrl, khm_Khmr, kik_Latn, kin_Latn, kir_Cyrl, kmb_Latn, kmr_Latn, knc_Arab,
    knc_Latn, kon_Latn, kor_Hang, lao_Laoo, lij_Latn, lim_Latn, lin_Latn, lit_Latn, lmo_Latn, ltg_Latn, ltz_Latn,
    lua_Latn, lug_Latn, luo_Latn, lus_Latn, lvs_Latn, mag_Deva, mai_Deva, mal_Mlym, mar_Deva, min_Arab, min_Latn,
    mkd_Cyrl, mlt_Latn, mni_Beng, mos_Latn, mri_Latn, mya_Mymr, nld_Latn, nno_Latn, nob_Latn, npi_Deva, nqo_Nkoo,
    nso_Latn, nus_Latn, nya_Latn, oci_Latn, ory_Orya, pag_Latn, pan_Guru, pap_Latn, pbt_Arab, pes_Arab, plt_Latn,
    pol_Latn, por_Latn, prs_Arab, quy_Latn, ron_Latn, run_Latn, rus_Cyrl, sag_Latn, san_Deva, sat_Olck, scn_Latn,
    shn_Mymr, sin_Sinh, slk_Latn, slv_Latn, smo_Latn, sna_Latn, snd_Arab, som_Latn, sot_Latn, spa_Latn, srd_Latn,
    srp_Cyrl, ssw_Latn, sun_Latn, swe_Latn, swh_Latn, szl_Latn, tam_Taml, taq_Latn, taq_Tfng, tat_Cyrl, tel_Telu,
    tgk_Cyrl, tgl_Latn, tha_Thai, tir_Ethi, tpi_Latn, tsn_Latn, tso_Latn, tuk_Latn, tum_Latn, tur_Latn, twi_Latn,
    tzm_Tfng, uig_Arab, ukr_Cyrl, umb_Latn, urd_Arab, uzn_Latn, vec_Latn, vie_Latn, war_Latn, wol_Latn, xho_Latn,
    ydd_Hebr, yor_Latn, yue_Hant, zho_Hans, zho_Hant, zsm_Latn, zul_Latn
  train:
    url: https://raw.githubusercontent.com/dadelani/sib-200/593cea88519930f776c1a4a1980b6a35b39dca57/data/annotated/{language}/train.tsv
    stand_in: sib200/{language}/train.tsv
  dev:
    url: https://raw.githubusercontent.com/dadelani/sib-200/593cea88519930f776c1a4a1980b6a35b39dca57/data/annotated/{language}/dev.tsv
    stand_in: sib200/{language}/dev.tsv
  test:
    url: https://raw.githubusercontent.com/dadelani/sib-200/593cea88519930f776c1a4a1980b6a35b39dca57/data/annotated/{language}/test.tsv
    stand_in: sib200/{language}/test.tsv

# NusaX: Winata et al. 2023, CC BY-SA.
nusax-{language}:
  kind: classification
  languages: {ace: acehnese, ban: balinese, bbc: toba_batak, bjn: banjarese, bug: buginese, eng: english,
    ind: indonesian, jav: javanese, mad: madurese, min: minangkabau, nij: ngaju, sun: sundanese}
  train:
    url: https://raw.githubusercontent.com/IndoNLP/nusax/75b0be5d982348332509f296e10d9bf9cb66d60f/datasets/sentiment/{folder}/train.csv
    stand_in: nusax/{folder}/train.csv
  dev:
    url: https://raw.githubusercontent.com/IndoNLP/nusax/75b0be5d982348332509f296e10d9bf9cb66d60f/datasets/sentiment/{folder}/valid.csv
    stand_in: nusax/{folder}/valid.csv
  test:
    url: https://raw.githubusercontent.com/IndoNLP/nusax/75b0be5d982348332509f296e10d9bf9cb66d60f/datasets/sentiment/{folder}/test.csv
    stand_in: nusax/{folder}/test.csv

# Injongo: Yu et al. 2025, CC BY 4.0.
injongo-{language}:
  kind: classification
  languages: amh, eng, ewe, hau, ibo, kin, lin, lug, orm, sna, sot, swa, twi, wol, xho, yor, zul
  train:
    url: https://raw.githubusercontent.com/masakhane-io/masakhane-nlu/1f8be590da6699aee3dc23de6f63e801e2352eff/InjongoIntent/{language}/train.jsonl
    stand_in: injongo/{language}/train.jsonl
  dev:
    url: https://raw.githubusercontent.com/masakhane-io/masakhane-nlu/1f8be590da6699aee3dc23de6f63e801e2352eff/InjongoIntent/{language}/dev.jsonl
    stand_in: injongo/{language}/dev.jsonl
  test:
    url: https://raw.githubusercontent.com/masakhane-io/masakhane-nlu/1f8be590da6699aee3dc23de6f63e801e2352eff/InjongoIntent/{language}/test.jsonl
    stand_in: injongo/{language}/test.jsonl
# An English row's `language` is the one that it was translated from. The training file also holds every test row.
injongo-eng: {columns: {language: null}, dev: null}

# AfriSenti: Muhammad et al. 2023, CC BY 4.0.
afrisenti-{language}:
  kind: classification
  languages: amh, arq, ary, hau, ibo, kin, orm, pcm, por, swa, tir, tso, twi, yor
  train:
    url: https://raw.githubusercontent.com/afrisenti-semeval/afrisent-semeval-2023/5aec3cfcf87b59f885e98641f72e52182776429d/data/{language}/train.tsv
    stand_in: afrisenti/{language}/train.tsv
  dev:
    url: https://raw.githubusercontent.com/afrisenti-semeval/afrisent-semeval-2023/5aec3cfcf87b59f885e98641f72e52182776429d/data/{language}/dev.tsv
    stand_in: afrisenti/{language}/dev.tsv
  test:
    url: https://raw.githubusercontent.com/afrisenti-semeval/afrisent-semeval-2023/5aec3cfcf87b59f885e98641f72e52182776429d/data/{language}/test.tsv
    stand_in: afrisenti/{language}/test.tsv
afrisenti-orm: {train: null}
afrisenti-tir: {train: null}

# Banking77: Casanueva et al. 2020, CC BY 4.0.
banking77:
  kind: classification
  language: en
  train:
    url: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data/train.csv
    stand_in: banking77/train.csv
  test:
    url: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data/test.csv
    stand_in: banking77/test.csv

# CLINC150: Larson et al. 2019, CC BY 3.0. Its out-of-scope rows are under other keys, and are not read.
clinc150:
  kind: classification
  language: en
  train:
    <<: &clinc
      url: https://raw.githubusercontent.com/clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data/data_full.json
      stand_in: clinc150/data_full.json
    key: train
  dev: {<<: *clinc, key: val}
  test: {<<: *clinc, key: test}

# HWU64: Liu et al. 2019, CC BY 4.0.
hwu64:
  kind: classification
  language: en
  train:
    url: https://raw.githubusercontent.com/jianguoz/Few-Shot-Intent-Detection/fa9553312b1dba54b1be0aae2d30b13171f898e5/Datasets/HWU64/train/seq.in
    stand_in: hwu64/train/seq.in
    label_file:
      url: https://raw.githubusercontent.com/jianguoz/Few-Shot-Intent-Detection/fa9553312b1dba54b1be0aae2d30b13171f898e5/Datasets/HWU64/train/label
      stand_in: hwu64/train/label
  dev:
    url: https://raw.githubusercontent.com/jianguoz/Few-Shot-Intent-Detection/fa9553312b1dba54b1be0aae2d30b13171f898e5/Datasets/HWU64/valid/seq.in
    stand_in: hwu64/valid/seq.in
    label_file:
      url: https://raw.githubusercontent.com/jianguoz/Few-Shot-Intent-Detection/fa9553312b1dba54b1be0aae2d30b13171f898e5/Datasets/HWU64/valid/label
      stand_in: hwu64/valid/label
  test:
    url: https://raw.githubusercontent.com/jianguoz/Few-Shot-Intent-Detection/fa9553312b1dba54b1be0aae2d30b13171f898e5/Datasets/HWU64/test/seq.in
    stand_in: hwu64/test/seq.in
    label_file:
      url: https://raw.githubusercontent.com/jianguoz/Few-Shot-Intent-Detection/fa9553312b1dba54b1be0aae2d30b13171f898e5/Datasets/HWU64/test/label
      stand_in: hwu64/test/label
