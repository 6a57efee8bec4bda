"""Jobs that would notice a watcher, or trip over one. Each begins with jobs/observer.py's names."""

AWKWARD_JOBS = {
    "joins_every_thread": """
        train()
        threading.Thread(target=time.sleep, args=(0.1,), name="upload").start()
        for thread in threading.enumerate():
            thread is threading.current_thread() or thread.join()
        torch.save(model.state_dict(), "final.pt")
    """,
    "leaves_a_pool_thread_idle_in_the_window": """
        import concurrent.futures
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(train, 13).result()
        train()
    """,
    "profiles_beside_an_idle_pool_thread": """
        import concurrent.futures
        os.environ["KINETO_LOG_LEVEL"] = "6"
        with torch.profiler.profile():
            pass
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(train, 13).result()
        with torch.profiler.profile() as theirs:
            train(2)
        print(sum(event.name == "aten::addmm" for event in theirs.events()))
    """,
    "trains_on_a_thread_that_ends_in_the_window": """
        thread = threading.Thread(target=train, args=(13,), name="trainer")
        thread.start()
        thread.join()
    """,
    "exits_while_a_daemon_thread_sleeps": """
        done = threading.Event()
        work = lambda: (train(13), done.set(), time.sleep(60))
        threading.Thread(target=work, daemon=True, name="trainer").start()
        done.wait()
    """,
    "traces_its_threads": """
        started = []
        threading.settrace(lambda *_: started.append(threading.current_thread().name))
        train()
        print(started, threading.active_count())
    """,
    "waits_for_a_blocked_signal": """
        train(8)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        print(signal.sigwait([signal.SIGTERM]))
        train()
    """,
    "raises_from_an_alarm": """
        def ring(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        train(20)
        list(DataLoader([1]))  # torch's first use of it swallows errors.
        for _ in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.003)
                for _ in range(9999):
                    for _ in DataLoader(range(9), generator=torch.Generator()):
                        pass
            except TimeoutError:
                print("timed out")
        train(10)
    """,
    "is_interrupted_during_collections": """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        train()
        for _ in range(3):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                gc.collect()
                time.sleep(1)
            except KeyboardInterrupt:
                print("interrupted")
    """,
    "has_its_own_handler_for_urgent_data": """
        train(12)
        signal.signal(signal.SIGURG, lambda *_: print("urgent"))
        train()
        os.kill(os.getpid(), signal.SIGURG)
    """,
    "closes_every_descriptor": """
        train(5)
        os.closerange(3, 4096)
        logs = [open(f"log{n}.txt", "w", buffering=1) for n in range(3)]
        for step in range(30):
            train(1)
            for log in logs:
                print(step, log.fileno(), file=log)
    """,
    "runs_out_of_descriptors": """
        import resource
        train(25)
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(open(os.devnull))
        train(5, look=False)
        print(len(held))
        [each.close() for each in held]
    """,
    "hands_descriptors_to_a_child": """
        import subprocess
        train(12)
        subprocess.run(["ls", "/proc/self/fd"], close_fds=False)
        train()
    """,
    "pickles_its_own_optimizer_by_value": """
        import cloudpickle, subprocess
        class Own(torch.optim.SGD):
            def step(self, closure=None):
                return super().step(closure)
        class Plain(torch.optim.Adam):
            pass
        own, plain = Own(model.parameters(), 0.01), Plain(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(own, 5)
        train(80, lambda: (own.step(), schedule.step(), own.zero_grad()))
        saved = cloudpickle.dumps((own, plain, plain.step, schedule))
        print(b"whyidle" in saved, type(cloudpickle.loads(saved)[0]).__name__)
    """,
    "pickles_what_the_probe_wraps": """
        import pickle
        train(80)
        wrapped = [torch.save, torch.set_num_threads, torch.cuda.empty_cache, nn.Module.eval]
        with open("all.pickle", "wb") as file:
            pickle.dump((wrapped, DataLoader([1]), DataLoader.__iter__), file)
        torch.save(model, "model.pt")
    """,
    "crashes_in_its_dataset": """
        class Rows(TensorDataset):
            def __getitem__(self, index):
                return x[0] * (1 / (index - 90))
        for batch in DataLoader(Rows(torch.ones(99))):
            train(1, batch=batch)
    """,
    "prints_a_workers_traceback": """
        def collate(_):
            raise ValueError("bad sample")
        train()
        try:
            next(iter(DataLoader([1], num_workers=1, collate_fn=collate)))
        except ValueError:
            traceback.print_exc()
    """,
    "crashes_in_its_optimizer": """
        class Failing(torch.optim.SGD):
            calls = 0
            def step(self):
                self.calls += 1
                assert self.calls not in (5, 90), self.calls
        optimizer = Failing(model.parameters(), 0.1)
        try:
            train(99, optimizer.step)
        except AssertionError:
            traceback.print_exc()
        train(99, optimizer.step)
    """,
    "fails_in_backward_and_in_saving": """
        train(80)
        for fail in (lambda: model(x).backward(), lambda: torch.save(model, "no/such/folder.pt")):
            try:
                fail()
            except RuntimeError:
                traceback.print_exc()
        DataLoader([], batch_size=0)
    """,
    "is_interrupted_inside_a_fetch": """
        def collate(_):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(5)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        train()
        try:
            next(iter(DataLoader([1], collate_fn=collate)))
        except KeyboardInterrupt as error:
            print([frame.name for frame in traceback.extract_tb(error.__traceback__)])
    """,
    "warns_about_its_caller": """
        def collate(batch):
            for level in (2, 5, 6):
                warnings.warn(f"from {level} up", stacklevel=level)
        train()
        next(iter(DataLoader([1], collate_fn=collate)))
    """,
    "makes_warnings_errors": """
        train(1)
        warnings.simplefilter("error")
        train()
        if not os.fork():
            os._exit(0)
        os.wait()
    """,
    "switches_collection_off_and_on": """
        train(5)
        for _ in range(200000):
            gc.disable()
            assert not gc.isenabled()
            gc.enable()
            assert gc.isenabled()
        gc.disable()
        train()
    """,
    "has_a_tracer_of_its_own": """
        calls = []
        def tracer(frame, *_):
            frame.f_code is update_by_hand.__code__ and calls.append(1)
        sys.settrace(tracer)
        train()
        print(len(calls), sys.gettrace() is tracer)
        sys.settrace(None)
    """,
    "forks_inside_the_window": """
        train(12)
        sys.stdout.flush()
        if not os.fork():
            train(20)
            print(model[0].bias.tolist(), signal.getsignal(signal.SIGURG))
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        train()
    """,
    "restarts_its_workers_and_uses_temporary_files": """
        import tempfile
        with tempfile.TemporaryDirectory():
            for _ in range(3):
                for batch in DataLoader(torch.randn(40, 8), 4, True, num_workers=1):
                    train(1, batch=batch, look=False)
    """,
    "replaces_itself_inside_the_window": """
        train(13)
        os.execvp("sh", ["sh", "-c", "grep -E 'Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd"])
    """,
    "leaves_a_process_running": """
        import subprocess
        train()
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        subprocess.Popen(["sh", "-c", "sleep 20; touch late.txt"], cwd="/proc", **quiet)
    """,
    "moves_away_and_empties_its_environment": """
        os.mkdir("run")
        os.chdir("run")
        os.environ.clear()
        os.umask(0o277)
        train()
        os.umask(0o022)
        open("done.txt", "w").close()
    """,
    "captures_its_own_streams": """
        import io
        with contextlib.redirect_stderr(io.StringIO()) as captured:
            saved = os.dup(2)
            os.dup2(os.open("low.txt", os.O_WRONLY | os.O_CREAT), 2)
            train()
            os.dup2(saved, 2)
        print(repr(captured.getvalue()))
    """,
    "exits_with_a_code_inside_the_window": """
        atexit.register(torch.save, model, "at_exit.pt")
        train(13)
        sys.exit(5)
    """,
}
