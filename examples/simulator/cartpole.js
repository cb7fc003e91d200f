// A cart-pole that trains a Paceline run. All that it knows of Paceline is simulator.proto.
//
//   npm install
//   paceline train cartpole.yaml --out runs/js
//   node cartpole.js runs/js
//
// In place of the run directory give host:port, or several with commas between, and set
// PACELINE_SIMULATOR_TOKEN; and PACELINE_SIMULATOR_CERTIFICATE if the run encrypts.
'use strict';

const fs = require('node:fs');
const path = require('node:path');
const { setTimeout: sleep } = require('node:timers/promises');
const grpc = require('@grpc/grpc-js');
const loader = require('@grpc/proto-loader');

const PROTO = path.join(__dirname, '../../protos/paceline_protos/v1/simulator.proto');
const { SimulatorService } = grpc.loadPackageDefinition(loader.loadSync(PROTO)).paceline.v1;

// A pole on a cart, after Barto, Sutton and Anderson (1983). Units are SI.
class CartPole {
  static spaces = {
    observationSpace: { box: { shape: [4] } },
    actionSpace: { discrete: { n: 2 } },
  };

  reset() {
    this.state = Array.from({ length: 4 }, () => (Math.random() - 0.5) / 10);
    this.steps = 0;
    return { observation: { numbers: this.state } };
  }

  step(action) {
    const gravity = 9.8, poleMass = 0.1, mass = 1.1, halfLength = 0.5, dt = 0.02;
    const [x, speed, angle, spin] = this.state;
    const sin = Math.sin(angle), cos = Math.cos(angle);
    const push = ((action === 1 ? 10 : -10) + poleMass * halfLength * spin ** 2 * sin) / mass;
    const turn = (gravity * sin - cos * push) / (halfLength * (4 / 3 - (poleMass * cos ** 2) / mass));
    const acceleration = push - (poleMass * halfLength * turn * cos) / mass;
    this.state = [x + dt * speed, speed + dt * acceleration, angle + dt * spin, spin + dt * turn];
    return {
      observation: { numbers: this.state },
      reward: 1,
      terminated: Math.abs(this.state[0]) > 2.4 || Math.abs(this.state[2]) > (12 * Math.PI) / 180,
      truncated: ++this.steps >= 500,
    };
  }
}

// Plays on one stream until that ends. Resolves to its status, and whether it was welcomed.
function play({ address, token, certificate, name }, onRoundTrip) {
  const credentials = certificate
    ? grpc.credentials.createSsl(fs.readFileSync(certificate))
    : grpc.credentials.createInsecure();
  const client = new SimulatorService(address, credentials, {
    'grpc.enable_http_proxy': 0,
    'grpc.use_local_subchannel_pool': 1, // or a new client would inherit gRPC's long back-off
    'grpc.keepalive_time_ms': 30_000, // ends the wait for an action if the run's machine vanishes
    ...(certificate && { 'grpc.ssl_target_name_override': name ?? 'paceline' }),
  });
  const metadata = new grpc.Metadata();
  metadata.set('paceline-token', token ?? '');

  const stream = client.play(metadata), pole = new CartPole();
  let welcomed = false, sentAt;
  stream.write({ hello: CartPole.spaces });
  stream.on('data', ({ action }) => {
    if (welcomed) onRoundTrip(performance.now() - sentAt);
    welcomed = true;
    const request = action
      ? { step: { number: action.number, ...pole.step(action.value.numbers[0]) } }
      : { reset: pole.reset() }; // after `welcome` or `done`
    sentAt = performance.now();
    stream.write(request);
  });
  stream.on('error', () => {}); // the status says the same
  return new Promise((resolve) => {
    stream.on('status', (status) => {
      client.close();
      resolve({ ...status, welcomed });
    });
  });
}

// Where to connect, and with what. Undefined while a run directory has no live run.
function locate(run, turn) {
  const { env } = process;
  const found = {
    token: env.PACELINE_SIMULATOR_TOKEN,
    certificate: env.PACELINE_SIMULATOR_CERTIFICATE,
    name: env.PACELINE_SIMULATOR_TLS_NAME,
  };
  let addresses = run.split(',');
  if (!/^[^/]+:\d+$/.test(run)) {
    const live = readJson(path.join(run, 'run.json'));
    if (!live) return undefined;
    addresses = live.external_addresses;
    if (!addresses) throw new Error(`the run in ${run} does not have env=external`);
    found.token ||= fs.readFileSync(path.join(run, 'simulators/token'), 'utf8').trim();
    if (live.external_tls_name) {
      found.name ||= live.external_tls_name;
      found.certificate ||= path.join(run, 'simulators/certificate.pem');
    }
  }
  return { ...found, address: addresses[turn % addresses.length] };
}

function readJson(file) {
  try {
    return JSON.parse(fs.readFileSync(file, 'utf8'));
  } catch (error) {
    if (error.code !== 'ENOENT') throw error;
  }
}

// Connects again and again until training has finished. Each address gets two seconds in turn.
async function main(run, onRoundTrip = () => {}) {
  const { OK, UNAVAILABLE, CANCELLED, INTERNAL, UNKNOWN } = grpc.status;
  const first = Math.floor(Math.random() * 1e6); // which spreads simulators over the workers
  let lostAt = Date.now(), wasLive = false, reason = `no run is live in ${run}`;
  while (Date.now() - lostAt < 600_000) {
    const target = locate(run, first + Math.floor((Date.now() - lostAt) / 2000));
    if (target) {
      wasLive = true;
      const { code, details, welcomed } = await play(target, onRoundTrip);
      if (code === OK) return;
      reason = `${grpc.status[code]}: ${details}`;
      if (![UNAVAILABLE, CANCELLED, INTERNAL, UNKNOWN].includes(code)) throw new Error(reason);
      if (welcomed) lostAt = Date.now();
    } else if (wasLive && readJson(path.join(run, 'summary.json'))?.status === 'finished') {
      return;
    }
    await sleep(200);
  }
  throw new Error(`no run has answered in ten minutes: ${reason}`);
}

module.exports = { CartPole, main };

if (require.main === module) {
  if (process.argv.length !== 3) {
    console.error('usage: node cartpole.js RUN_DIRECTORY | HOST:PORT[,HOST:PORT...]');
    process.exit(2);
  }
  main(process.argv[2]).catch((error) => {
    console.error(`error: ${error.message}`);
    process.exit(1);
  });
}
