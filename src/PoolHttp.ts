export { middleware, orUnavailable } from "./http/unavailable.js"
export { type Authorization, diagnosis, readiness, stats, statusPage } from "./http/routes.js"
