"""Writes eight scripts, as people write them before they think of speed."""

HEAD = """import torch, torchvision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

class Images:
    def __init__(self, side, classes, transform=lambda x: x):
        self.side, self.classes, self.transform = side, classes, transform

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.transform(torch.rand(3, self.side, self.side)), index % self.classes

"""
TRAIN = """
optimizer = torch.optim.{optimizer}
for x, y in {batches}:
    optimizer.zero_grad()
    {loss}.backward()
    optimizer.step()
"""
EVAL = """
model.eval()
torch.set_grad_enabled(False)
for x in {batches}:
    print({answer})
"""
_CLASSIFY = "F.cross_entropy(model(x), y)"
_FOREVER = "({} for _ in range(10**6))".format
SCRIPTS = {
    "shufflenet_train": "model = torchvision.models.shufflenet_v2_x1_0(num_classes=100)"
    + TRAIN.format(
        optimizer="SGD(model.parameters(), 0.01, 0.9)", batches="DataLoader(Images(96, 100), 16)", loss=_CLASSIFY
    ),
    "regnet_eval": "model = torchvision.models.regnet_y_400mf()"
    + EVAL.format(batches=_FOREVER("torch.rand(8, 3, 160, 160)"), answer="model(x).argmax(1)"),
    "segmenter_train": """
def double(a, b):
    first, second = nn.Conv2d(a, b, 3, padding=1), nn.Conv2d(b, b, 3, padding=1)
    return nn.Sequential(first, nn.GroupNorm(4, b), nn.SiLU(), second, nn.SiLU())

class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up, self.head = double(3, 16), double(16, 48), double(64, 16), nn.Conv2d(16, 5, 1)

    def forward(self, x):
        x = self.down(x)
        deep = F.interpolate(self.middle(F.max_pool2d(x, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([x, deep], 1)))

model = Segmenter()"""
    + TRAIN.format(
        optimizer="Adam(model.parameters())",
        batches=_FOREVER("(torch.rand(6, 3, 96, 96), torch.randint(5, (6, 96, 96)))"),
        loss=_CLASSIFY,
    ),
    "bert_eval": """import transformers
config = transformers.BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)
model = transformers.BertForSequenceClassification(config)"""
    + EVAL.format(batches=_FOREVER("torch.randint(30000, (16, 128))"), answer="model(x).logits.argmax(1)"),
    "llama_train": """import transformers
config = transformers.LlamaConfig(vocab_size=8000, hidden_size=192, intermediate_size=512, num_hidden_layers=3,
                                  num_attention_heads=6)
model = transformers.LlamaForCausalLM(config)"""
    + TRAIN.format(
        optimizer="AdamW(model.parameters())",
        batches=_FOREVER("(torch.randint(8000, (8, 128)), None)"),
        loss="model(x, labels=x).loss",
    ),
    "recommender_train": """
class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200_000, 32)
        self.top = nn.Sequential(nn.Flatten(), nn.Linear(12 * 32, 256), nn.ReLU(), nn.Linear(256, 2))

    def forward(self, ids):
        return self.top(self.table(ids))

model = Recommender()"""
    + TRAIN.format(
        optimizer="Adam(model.parameters())",
        batches=_FOREVER("(torch.randint(200_000, (1024, 12)), torch.randint(2, (1024,)))"),
        loss=_CLASSIFY,
    ),
    "augmented_train": """from torchvision.transforms import v2
augment = v2.Compose([v2.RandomResizedCrop(32), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.GaussianBlur(5)])
model = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU(),
                      nn.Flatten(), nn.Linear(3136, 10))"""
    + TRAIN.format(
        optimizer="SGD(model.parameters(), 0.01)", batches="DataLoader(Images(128, 10, augment), 64)", loss=_CLASSIFY
    ),
    "field_eval": """
class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(48, 128), nn.Softplus(), nn.Linear(128, 128), nn.Softplus(),
                                    nn.Linear(128, 4))

    def forward(self, points):
        angles = (points[..., None] * 2.0 ** torch.arange(8)).flatten(-2)
        found = self.layers(torch.cat([angles.sin(), angles.cos()], -1))
        opacity = 1 - torch.exp(-found[..., 0].relu() / 64)
        return ((opacity * torch.cumprod(1 - opacity, -1))[..., None] * found[..., 1:].sigmoid()).sum(-2)

model = Field()"""
    + EVAL.format(batches=_FOREVER("torch.rand(1024, 64, 3)"), answer="model(x).mean()"),
}


def write(folder):
    for name, code in SCRIPTS.items():
        (folder / f"{name}.py").write_text(HEAD + code)
        yield folder / f"{name}.py"
