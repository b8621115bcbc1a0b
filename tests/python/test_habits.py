"""What scripts do to their tensors at any moment and through any alias, mostly after the recording has ended."""

import copy
import io
import threading

import pytest
import torch
from harness import DEVICE, execute, placed
from models import Net, batch, train
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.any_device, pytest.mark.forced]

HABITS = []


def habit(function):
    HABITS.append(function)
    return function


def exported(tensor):
    """NumPy cannot share a GPU's memory."""
    return tensor.numpy() if DEVICE == "cpu" else torch.from_dlpack(tensor)


def late(action):
    return lambda step: action(step) if step >= 4 else None


@habit
def writes_through_data_and_old_aliases(see):
    model = Net()
    aliases, rows = model.state_dict(), model.head.weight.detach()[3:9]

    def edit(_):
        for p in model.parameters():
            p.data.clamp_(-0.05, 0.05)
        rows.mul_(0.5)
        see(aliases)

    train(see, model, before=late(edit), after=late(edit))


@habit
def weights_written_in_the_middle_of_a_pass(see):
    model = Net()
    model.embed.max_norm = 1.0

    def edit(module, _):
        if len(see.seen) >= 4:
            model.blocks[2].up.weight.data.mul_(0.99)
            model.head.weight.data.add_(0.001)

    model.blocks[1].register_forward_pre_hook(edit)
    train(see, model)


@habit
def a_frozen_weight_and_a_buffer_replaced_between_forward_and_backward(see):
    model, conv, gate = Net(), placed(nn.Conv1d(128, 128, 1)).requires_grad_(False), placed(torch.rand(160, 128))

    def replace(*_):
        conv.weight.data, gate.data = conv.weight.data * 0.9, gate * 0.9

    model.blocks[0].register_forward_hook(lambda _module, _inputs, x: conv(x.t()[None])[0].t() * gate)
    model.register_forward_hook(replace)
    train(see, model)


@habit
def numpy_and_dlpack_views(see):
    model, views = Net(), []

    def export(step):
        if step == 4:
            views.append(exported(model.head.weight.detach()))
            views.append(torch.from_dlpack(model.embed.weight.detach()))
            views.append(torch.from_dlpack(torch.utils.dlpack.to_dlpack(model.blocks[0].up.weight.data)))
        for view in views:
            view *= 0.5
            see(torch.as_tensor(view).clone())

    train(see, model, after=export)


@habit
def exports_that_outlive_their_tensors(see):
    model, log = Net(layers=8), []
    model.blocks[0].up.register_forward_hook(lambda _module, _inputs, x: log.append(torch.from_dlpack(x.detach())))

    def export(step):
        log.append(exported(model.head.weight.grad))
        if step == 4:
            log.append(torch.from_dlpack(torch.utils.dlpack.to_dlpack(model.embed.weight)))

    train(see, model, before=export)
    see([torch.as_tensor(entry) for entry in log])


@habit
def attributes_of_tensors_that_a_custom_function_saves(see):
    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, None, weight)
            return x @ weight.t()

        @staticmethod
        def backward(context, slope):
            x, _, weight = context.saved_tensors
            return slope @ weight * x.gain, slope.t() @ x * weight.mask

    def project(x):
        x.gain = 0.5
        return Masked.apply(x, model.head.weight)

    model = Net()
    model.head.forward, model.head.weight.mask = project, placed(torch.rand(256, 128) < 0.5)
    train(see, model)


@habit
def a_profiler_that_traces_python(see):
    model = Net()

    def profile(step):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True):
            model(batch(step)).backward()

    train(see, model, before=late(profile), steps=5)


@habit
def gradients_read_edited_and_replaced(see):
    model = Net()

    def edit(_):
        see([p.grad for p in model.parameters()])
        model.blocks[1].up.weight.grad.zero_()
        model.blocks[0].up.weight.grad = torch.ones_like(model.blocks[0].up.weight)
        model.head.weight.grad = None

    train(see, model, before=late(edit))


@habit
def state_edited_saved_and_rolled_back(see):
    model, file = Net(), io.BytesIO()
    optimizer = torch.optim.AdamW(model.parameters())

    def edit(step):
        optimizer.state[model.head.weight]["exp_avg"].mul_(0.5)
        if step == 4:
            torch.save((model.state_dict(), optimizer.state_dict()), file)
        if step == 6:
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)

    train(see, model, optimizer, after=late(edit), steps=9)


@habit
def the_model_copied_and_pickled_whole(see):
    model = Net()

    def copy_it(step):
        file = io.BytesIO()
        torch.save(model, file)
        for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            other(batch(step)).backward()
            see(other, other.head.weight.grad)

    train(see, model, after=late(copy_it))


@habit
def storages_swapped_resized_and_shared(see):
    model = Net()
    spare = [torch.randn_like(model.head.weight)]

    def swap(step):
        model.head.weight.data, spare[0] = spare[0], model.head.weight.data
        storage = model.embed.weight.untyped_storage()
        storage.resize_(storage.nbytes() + 4096)
        if step == 5:
            model.blocks[0].share_memory()
            model.double().float()
        see(spare)

    train(see, model, after=late(swap), steps=8)


@habit
def gradients_changed_between_backward_and_their_norms(see):
    model = Net()

    def clip(step):
        if step == 4:
            model.head.weight.grad.data.mul_(3)
            model.embed.weight.grad = model.embed.weight.grad.t().contiguous().t()
        if step == 5:
            model(batch(9)).backward()
        see(nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type=1 if step == 6 else 2))
        see(model.head.weight.grad.norm())

    train(see, model, before=clip, steps=8)


@habit
def layers_frozen_thawed_added_and_skipped(see):
    class Model(Net):
        def body(self, x):
            for index in torch.randperm(len(self.blocks))[: 2 + len(see.seen) % 2].tolist():
                x = self.blocks[index](x)
            return x

    model = Model(layers=4)
    model.blocks[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())

    def change(step):
        model.blocks[step % 2].requires_grad_(True)
        model.blocks[2].requires_grad_(step % 2 == 0)
        if step == 5:
            model.blocks.append(copy.deepcopy(model.blocks[1]))
            optimizer.add_param_group({"params": model.blocks[-1].parameters()})

    train(see, model, optimizer, after=late(change), steps=9)


@habit
def exceptions_in_the_middle_of_a_step(see):
    model, now = Net(), {"step": 0}
    optimizer = torch.optim.AdamW(model.parameters())

    def fail_at(step):
        def hook(*_):
            if now["step"] == step:
                raise ArithmeticError

        return hook

    model.blocks[1].register_forward_hook(fail_at(4))
    model.blocks[1].up.weight.register_hook(fail_at(5))
    optimizer.register_step_post_hook(fail_at(6))
    for now["step"] in range(9):
        try:
            model(batch(now["step"])).backward()
            optimizer.step()
            optimizer.zero_grad()
        except ArithmeticError:
            see([p.grad for p in model.parameters()])
    see(model, optimizer)


@habit
def retained_graphs_and_second_derivatives(see):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(6):
        loss = model(batch(step))
        slopes = torch.autograd.grad(loss, [model.embed.weight, model.head.weight], create_graph=True)
        loss.backward(retain_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        optimizer.step()
        optimizer.zero_grad()
    see(model)


@habit
def own_saved_tensor_hooks_and_torch_func(see):
    class Model(Net):
        def body(self, x):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
                x = self.blocks[0](x)
            if len(see.seen) >= 4:
                see(torch.func.grad(lambda y: self.blocks[1](y).sum())(x.detach()))
                see(torch.vmap(self.blocks[1])(x.detach().view(4, 40, -1)))
            return super().body(x)

    train(see, Model())


@habit
def both_kinds_of_checkpointing_with_dropout(see):
    class Model(Net):
        def body(self, x):
            for index, block in enumerate(self.blocks):
                x = checkpoint(block, x, use_reentrant=index % 2 == 0)
            return x

    train(see, Model(layers=4, dropout=0.1))


@habit
def loss_scaling_with_overflows(see):
    model, scaler = Net(), torch.amp.GradScaler(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(9):
        scaler.scale(model(batch(step)) * (float("inf") if step in (0, 6) else 1)).backward()
        scaler.unscale_(optimizer)
        see(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    see(model, scaler.get_scale())


@habit
def an_update_written_by_hand(see):
    model = Net()
    for step in range(7):
        for micro in range(2):
            model(batch(step + micro)).backward()
        for p in model.parameters():
            p.data -= 0.1 * p.grad
            p.grad = None
    see(model)


@habit
def an_optimizer_for_each_parameter_inside_backward(see):
    model = Net()
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}

    def update(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in optimizers:
        p.register_post_accumulate_grad_hook(update)
    for step in range(7):
        model(batch(step)).backward()
    see(model)


@habit
def no_modules_at_all(see):
    weights = [torch.randn(512, 512, device=DEVICE).div(22).requires_grad_() for _ in range(4)]
    optimizer = torch.optim.Adam(weights)
    for _ in range(7):
        x = torch.randn(128, 512, device=DEVICE)
        for weight in weights:
            x = torch.tanh(x @ weight)
        x.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    see(weights)


@habit
def recurrent_and_convolutional_layers(see):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.RReLU(inplace=True))
            self.cell, self.rnn = nn.LSTMCell(128, 128), nn.GRU(128, 128)
            self.attention = nn.MultiheadAttention(128, 2)
            self.out = nn.utils.parametrizations.weight_norm(nn.Linear(128, 128))

        def forward(self, images):
            x = self.rnn(self.cell(self.conv(images).reshape(-1, 128))[0].view(2, -1, 128))[0]
            return self.out(self.attention(x, x, x)[0]).square().mean()

    train(
        see, Model().to(memory_format=torch.channels_last), data=lambda _: placed(torch.randn(2, 64, 16, 16)), steps=5
    )


@habit
def sparse_gradients(see):
    model = Net()
    model.embed.sparse = True
    train(see, model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))


@habit
def forked_loader_workers_that_use_a_module(see):
    model, encoder = Net(), nn.Linear(256, 160).requires_grad_(False)

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return encoder(torch.full((256,), index + 1.0)).argsort()

    loader = torch.utils.data.DataLoader(Data(), batch_size=None, num_workers=2)
    batches = (item for _ in range(3) for item in loader)
    train(see, model, data=lambda _: placed(next(batches)))
    batches.close()


@habit
def a_thread_that_runs_a_frozen_model_meanwhile(see):
    model, teacher = Net(), Net().requires_grad_(False)
    stop, losses = threading.Event(), set()

    def teach():
        while not stop.is_set() or not losses:
            losses.add(float(teacher(batch(0))))

    thread = threading.Thread(target=teach)
    thread.start()
    try:
        train(see, model, after=lambda step: see(teacher(batch(step))), steps=5)
    finally:
        stop.set()
        thread.join()
    see(sorted(losses))


@habit
def training_on_another_thread(see):
    model = Net()
    thread = threading.Thread(target=train, args=(see, model))
    thread.start()
    thread.join()


@pytest.mark.parametrize("script", HABITS, ids=lambda script: script.__name__)
@pytest.mark.filterwarnings("ignore")
def test_results_are_bit_identical(stages, script):
    stages.gpu["overtaking"] = 1
    stages.forces &= script is not own_saved_tensor_hooks_and_torch_func  # torch.func refuses checkpoints.
    planned = stages.compare(script)
    assert stages.recompute(script).seen == planned.seen


def test_checkpoints_pass_between_planned_and_plain_runs(stages):
    def script(see, steps=7, load=None, save=None):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        if load:
            weights, state = torch.load(stages.folder / load)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        train(see, model, optimizer, data=lambda _: batch(0), steps=steps)
        if save:
            torch.save((model.state_dict(), optimizer.state_dict()), stages.folder / save)

    stages.record(script)
    stages.generate()
    stages.run(lambda see: script(see, 3, save="planned.pt"))
    execute(lambda see: script(see, 3, save="plain.pt"))
    expected = execute(script).seen[3:]
    assert execute(lambda see: script(see, 4, load="planned.pt")).seen == expected
    assert stages.run(lambda see: script(see, 4, load="plain.pt")).seen == expected
