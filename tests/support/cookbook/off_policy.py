"""A command for the cookbook's trainer on a teacher's top-k, which has none of its own."""

import asyncio
import sys

from tinker_cookbook.distillation import train_off_policy
from tinker_cookbook.distillation.datasets import TeacherConfig
from tinker_cookbook.supervised.data import FromConversationFileBuilder
from tinker_cookbook.supervised.types import ChatDatasetBuilderCommonConfig

model, teacher, file, logs = sys.argv[1:]
common = ChatDatasetBuilderCommonConfig(
    model_name_for_tokenizer=model, renderer_name="qwen3_instruct", max_length=256, batch_size=4
)
data = train_off_policy.DatasetWithTeacher(
    dataset_builder=FromConversationFileBuilder(common_config=common, file_path=file),
    teacher_config=TeacherConfig(base_model=teacher),
)
config = train_off_policy.Config(
    recipe_name="off_policy",
    model_name=model,
    dataset_configs=[data],
    learning_rate=1e-2,
    lora_rank=4,
    batch_size=4,
    max_steps=2,
    log_path=logs,
)
asyncio.run(train_off_policy.main(config))
