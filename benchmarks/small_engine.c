/* Stands in for the `vllm` command, in so little memory that a thousand fit on one machine.
   It answers /metrics with a short page, and anything else with one token. Connections are kept alive. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CONNECTIONS = 16 };
static const char METRICS[] = "vllm:generation_tokens_total 1\nvllm:kv_cache_usage_perc 0\n"
                              "vllm:cache_config_info{kv_cache_size_tokens=\"4096\"} 1\n";
static const char COMPLETION[] = "{\"choices\":[{\"index\":0,\"text\":\" 0\",\"finish_reason\":\"length\"}]}";

/* Reads one whole request and answers it. 0 when the connection has ended. */
static int answer(int connection) {
    static char request[8192];
    for (size_t size = 0;;) {
        ssize_t more = read(connection, request + size, sizeof request - 1 - size);
        if (more <= 0) return 0;
        request[size += more] = 0;
        char *end = strstr(request, "\r\n\r\n"), *length = strcasestr(request, "content-length:");
        if (end && end + 4 + (length ? atoi(length + 15) : 0) <= request + size) break;
    }
    const char *body = strncmp(request, "GET /metrics", 12) ? COMPLETION : METRICS;
    return dprintf(connection, "HTTP/1.1 200 OK\r\nContent-Length: %zu\r\n\r\n%s", strlen(body), body) > 0;
}

int main(int count, char **words) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    for (int i = 1; i < count; i++) {
        if (!strcmp(words[i], "--version")) return puts("0.33.0") < 0;
        if (!strcmp(words[i - 1], "--port")) address.sin_port = htons(atoi(words[i]));
    }
    struct pollfd watched[1 + CONNECTIONS] = {{socket(AF_INET, SOCK_STREAM, 0), POLLIN}};
    setsockopt(watched->fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(watched->fd, (struct sockaddr *)&address, sizeof address) || listen(watched->fd, CONNECTIONS))
        return perror("OSError"), 1;
    signal(SIGPIPE, SIG_IGN);
    for (int open = 1; poll(watched, open, -1) > 0;) {
        for (int i = open - 1; i > 0; i--)
            if (watched[i].revents && !answer(watched[i].fd)) close(watched[i].fd), watched[i] = watched[--open];
        if (watched->revents && open <= CONNECTIONS)
            watched[open++] = (struct pollfd){accept(watched->fd, NULL, NULL), POLLIN};
    }
}
